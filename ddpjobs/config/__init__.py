"""What every other part shares: settings, templates, durations, states and errors."""
