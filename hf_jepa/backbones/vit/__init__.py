"""Our vision transformer, for images and for video, and the stock formats that it is read from and written in."""
