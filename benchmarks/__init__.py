"""Speed and memory measurements. docs/speed.md has their figures."""
