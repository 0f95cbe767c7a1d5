"""The parts of the HTML pages: their charts, bars and detailed tables."""
