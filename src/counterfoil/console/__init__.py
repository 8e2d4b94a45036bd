"""The pages. They are rendered on the server, from the services that the API uses."""
