"""Ways of measuring a gradient. A method answers one question with gaps and error bars, and draws no conclusion."""
