apiVersion: v2
name: waldelta
description: Keeps Delta Lake tables equal to Postgres tables
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
