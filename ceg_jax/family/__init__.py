"""The interface that every model implements, and training, generating and saving through it."""
