"""The fits that need no gradient steps: the sparse head, the eraser, calibration and the gate's start."""
