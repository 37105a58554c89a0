"""What any remote backend needs: the project's package, library checks, and messages to an agent."""
