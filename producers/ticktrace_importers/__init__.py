"""Internal. Turns the files of other tools into raw batches."""
