"""What is read from the topics for people: the index, status, costs, scores and timelines."""
