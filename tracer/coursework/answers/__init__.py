"""Reading answers as students write them. Nothing here knows which answer is right."""
