"""What every layer needs: errors, events, files, plots, and the private APIs of Flower and Ray."""
