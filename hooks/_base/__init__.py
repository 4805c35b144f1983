"""What every other layer uses: torch's private APIs, containers, devices, axes and options."""
