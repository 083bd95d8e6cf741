"""The dashboard: pages rendered from the store on request, with a little script on top."""
