"""The page at /docs. Its script runs in the server's own origin, so the browser takes only these files."""

_FILES = "https://cdn.jsdelivr.net/npm/swagger-ui-dist@5.36.0"

API_PAGE = f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<title>Tunery's REST API</title>
<link rel="stylesheet" href="{_FILES}/swagger-ui.css" crossorigin="anonymous"
  integrity="sha384-z/AtSaOHGn5MJ5auAHXUypohywlIWLBZo1jeGmhdpVIbCnFhxAH92cwdV41oyINc">
<div id="routes"></div>
<script src="{_FILES}/swagger-ui-bundle.js" crossorigin="anonymous"
  integrity="sha384-fUpRgC19yPykTqzdrUbdAg8NTiu16NEKf9U12J+IJWCg8/1mEI8f2+PEIz60Wyd+"></script>
<script>SwaggerUIBundle({{url: "openapi.json", dom_id: "#routes"}})</script>
</html>
"""
