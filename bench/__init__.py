"""Times waldelta beside baselines from the same run, and checks each result against the source."""
