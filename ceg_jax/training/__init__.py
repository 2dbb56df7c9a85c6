"""One step and one loop, for the teacher and the joint model."""
