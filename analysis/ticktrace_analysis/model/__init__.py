"""One attempt as arrays: what the rules read. Nothing here judges or writes a sentence."""
