"""Where new work should go. Nothing here is part of the control step, or writes to equipment."""
