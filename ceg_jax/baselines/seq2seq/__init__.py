"""The Seq2Seq baseline."""
