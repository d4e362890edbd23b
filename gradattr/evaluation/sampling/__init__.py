"""A behaviour as people meet it: replies sampled from prompts, and a judge that flags some."""
