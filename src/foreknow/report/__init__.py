"""Output for people and other programs: plain text, pages, figures and exported vectors."""
