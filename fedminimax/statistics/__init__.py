"""What is learnt from rows, as sums that add up across sites and can take noise."""
