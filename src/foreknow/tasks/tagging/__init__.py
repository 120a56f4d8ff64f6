"""The task `tag`: a tag for each token, and the spans that the tags form."""
