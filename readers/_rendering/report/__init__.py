"""The report: one HTML file that works offline, made of the sections that `page` lists."""
