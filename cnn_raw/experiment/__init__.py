"""Everything around training: opening, resuming and recording a run, a finished run, and its export."""
