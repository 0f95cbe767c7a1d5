"""The launches that explain a result and are never scored, and the files that launches keep for that."""
