"""The one HTML renderer, behind the export, the reports and the viewer."""
