# The role of the head node in aws.yaml. Ray's default role may not read the SSM parameter that names the workers' image.
AWSTemplateFormatVersion: "2010-09-09"
Resources:
  Role:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: "sts:AssumeRole"}
      ManagedPolicyArns: ["arn:aws:iam::aws:policy/AmazonEC2FullAccess"]
      Policies:
        - PolicyName: find-the-image
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - {Effect: Allow, Action: "ssm:GetParameters", Resource: "arn:aws:ssm:*:*:parameter/aws/service/deeplearning/*"}
  Profile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      InstanceProfileName: evoke-head
      Roles: [{Ref: Role}]
