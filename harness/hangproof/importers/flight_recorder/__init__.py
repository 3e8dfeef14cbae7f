"""Read the dumps of torch's Flight Recorder, without torch."""
