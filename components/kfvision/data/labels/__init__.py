"""What the readers of label files share, whatever their task."""
