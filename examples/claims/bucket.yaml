# A custom resource for each Claim. An operator of the provider's makes the bucket, and writes its
# key to the Secret that the resource names.
# borough provide bucket.yaml -n store | kubectl apply -f -
apiVersion: borough.mesh/v1
kind: Template
metadata: {name: bucket}
spec:
  claimants: {namespaces: [shop-dev], maxEach: 2}
  parameters:
    region: {type: string, enum: [us-east-1, eu-west-1]}
    purpose: {type: string, maxLength: 100, default: ""}
  objects:
  - apiVersion: storage.example.test/v1
    kind: Bucket
    metadata: {name: "${instance}"}
    spec:
      region: "${params.region}"
      tags: {owner: "${claim.namespace}/${claim.name}", purpose: "${params.purpose}"}
      writeKeyTo: "${instance}-creds"
  outputs:
    key: {secret: "${instance}-creds", key: accessKey}
