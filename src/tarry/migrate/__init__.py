"""All that Tarry knows of what its earlier releases stored, and of their defaults."""
