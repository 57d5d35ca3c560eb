"""The pages that tell a person what prepare understood, and what a run did."""
