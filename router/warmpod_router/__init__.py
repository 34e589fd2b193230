"""Who gets the request: load ledger, policies, HTTP proxy, endpoint picker and status page."""
