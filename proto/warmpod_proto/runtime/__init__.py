"""What every process needs: settings, errors, logs, tracing, TLS, tokens, listeners and background tasks."""
