"""gradattr beside bergson, dattri-llm, TRAK and kronfluence."""
