"""The fold, and the views that are pure functions of what it builds."""
