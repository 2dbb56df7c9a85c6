"""CEG, with all that only it needs: the teacher, labelling, the release's checkpoints and the twin."""
