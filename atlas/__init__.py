"""The build of the bundled blood atlas from public cohorts. docs/methods/atlas.md describes the method."""
