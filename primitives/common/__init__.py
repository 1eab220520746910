"""The shell that every operation shares: options, checks, jobs, threads, the fallback and explanations."""
