"""The task `answer`: questions over facts and documents, with evidence."""
