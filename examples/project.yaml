# borough render -n mesh project.yaml | kubectl apply -f -
apiVersion: borough.mesh/v1
kind: Project
metadata: {name: shop}
spec:
  namespaces: [shop-dev, shop-prod]
  mayOffer: {prefix: shop-, max: 10}
  readers: [{kind: Group, name: support}]
  owners: [{kind: User, name: shop-lead}]
  serviceAccounts: [{name: gitops, actAsOwner: true}]
