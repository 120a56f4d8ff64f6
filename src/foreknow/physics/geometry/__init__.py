"""The domains that equations hold on."""
