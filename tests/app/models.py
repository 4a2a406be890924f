from django.db import models


class Account(models.Model):
    balance = models.IntegerField(default=0)


class Event(models.Model):
    label = models.CharField(max_length=100, unique=True)


class SavingsAccount(Account):
    class Meta:
        proxy = True
