"""Parts of a graph whose shape alone says that they need range or digits, whatever the samples show."""
