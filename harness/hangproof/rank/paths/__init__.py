"""Record which way a rank goes at the conditions and loops of the user's code."""
