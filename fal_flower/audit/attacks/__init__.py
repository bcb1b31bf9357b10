"""The attacks that an audit runs, and the search that drives them."""
