"""What the matrix products share: checks, layouts, the planner, dispatch, the fallback and storage."""
