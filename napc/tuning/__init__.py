"""What a layout does (`napc explain`), and the search for a better one (`napc tune`)."""
