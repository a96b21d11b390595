"""nbkit's models in EleutherAI's lm-evaluation-harness."""
