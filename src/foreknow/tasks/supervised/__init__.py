"""What `classify`, `tag` and `nodes` share: label schemas, rules at training time, scoring and calibration."""
