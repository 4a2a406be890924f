"""Run the shop on real servers, and race buyers against it over HTTP."""
