"""What `collect` is made of: it joins the stages from data to store."""
