"""`infer`: probabilities from first-order knowledge and facts, with no network. It keeps no model."""
