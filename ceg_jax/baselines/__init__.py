"""The paper's five baselines, and what they share."""
